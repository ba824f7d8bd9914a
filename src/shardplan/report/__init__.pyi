from .plan_plots import plot_graph as plot_graph
from .plan_plots import plot_memory as plot_memory
from .plan_plots import plot_memory_profile as plot_memory_profile
from .plan_plots import plot_search as plot_search
from .plan_plots import plot_timeline as plot_timeline
from .result_plots import plot_capacity as plot_capacity
from .result_plots import plot_convergence as plot_convergence
from .result_plots import plot_profile as plot_profile
