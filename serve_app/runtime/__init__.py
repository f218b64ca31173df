"""A loaded model that answers requests, with neither Ray nor HTTP."""
