"""The parts of the scheduler. They handle integers and seconds: no tensors, sockets or clocks."""
