"""LinearLayer16."""
