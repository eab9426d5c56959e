"""The HTTP server: the review page, the inspection API and monitoring."""
