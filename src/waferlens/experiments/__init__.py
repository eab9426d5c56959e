"""Experiments with several models: studies, hyperparameter tuning and ensembles."""
