"""What the model is built from: its config, the interface of a readout, the loss and the record of its training."""
