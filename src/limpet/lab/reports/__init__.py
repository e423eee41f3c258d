"""Reports: a sweep's results as a page, tables and figures."""
