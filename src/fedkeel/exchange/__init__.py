"""What crosses between the server and the sites."""
