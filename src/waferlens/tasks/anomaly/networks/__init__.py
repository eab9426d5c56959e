"""The anomaly architectures: a memory bank (the default) and an autoencoder."""
