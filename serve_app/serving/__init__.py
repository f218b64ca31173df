"""The Ray Serve application. Only this package imports Ray."""
