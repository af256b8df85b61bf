"""Two MPI ranks swap a megabyte and check it."""

import random

from mpi4py import MPI

SIZE = 1 << 20

world = MPI.COMM_WORLD
peer = 1 - world.rank
received = bytearray(SIZE)
world.Sendrecv(random.Random(world.rank).randbytes(SIZE), peer, recvbuf=received)
assert received == random.Random(peer).randbytes(SIZE)
print(f"rank {world.rank} checked")
