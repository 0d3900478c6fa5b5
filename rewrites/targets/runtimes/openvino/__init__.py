"""OpenVINO's CPU back end."""
