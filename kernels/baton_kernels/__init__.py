"""One op interface, and the back ends that implement it."""
