"""`--static`: fixing the sizes of the inputs, and computing what follows from them."""
