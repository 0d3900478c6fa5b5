"""LinearLayer."""
