"""Small tools that are independent of curvature. The lab and the integrations may use them too."""
