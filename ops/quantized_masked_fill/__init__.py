"""QuantizedMaskedFill."""
