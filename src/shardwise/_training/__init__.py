"""What a training script needs beside its model: data, checkpoints and signals."""
