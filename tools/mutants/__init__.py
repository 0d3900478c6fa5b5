"""Measuring verification: defects are planted in pretrained models, and it must find them."""
