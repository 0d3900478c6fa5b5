"""Computing with tensors that have more axes than the target takes."""
