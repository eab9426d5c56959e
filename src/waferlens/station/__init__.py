"""The review station: review database, run ingest, retraining, model registry and hot folder."""
