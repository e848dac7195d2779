"""What a client can compute: losses, gradients and Hessians on its rows."""
