"""The task-independent steps of inference: model files, preprocessing, engines and the verdict policy."""
