"""Small tools that know nothing of curvature. The lab and the integrations may use them too."""
