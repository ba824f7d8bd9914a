from .backend import Backend as Backend
from .communicator import Communicator as Communicator
from .mpi import Mpi as Mpi
from .simulator import Simulator as Simulator
from .usage import Usage as Usage
