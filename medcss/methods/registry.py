"""The methods that train, by name. A site may choose only those of `kinds.SITE_METHODS`."""

from medcss.methods.base import Method
from medcss.methods.branch import Branch
from medcss.methods.dkd import Dkd
from medcss.methods.finetune import FineTuning
from medcss.methods.lwf import Lwf
from medcss.methods.mib import Mib
from medcss.methods.plop import Plop
from medcss.methods.pmcd import Pmcd
from medcss.methods.ssul import Ssul
from medcss.methods.star import Star

METHODS: dict[str, type[Method]] = {
    "branch": Branch,
    "star": Star,
    "pmcd": Pmcd,
    "finetune": FineTuning,
    "lwf": Lwf,
    "mib": Mib,
    "plop": Plop,
    "ssul": Ssul,
    "dkd": Dkd,
    # These two differ only in the data that a benchmark gives them: all steps at once, and some kept images.
    "joint": FineTuning,
    "star-m": Star,
}
