"""Standard ops that an older opset lacks, or for which a target has no kernel."""
