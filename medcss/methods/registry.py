"""The methods that train, by name."""

from medcss.methods.base import Method
from medcss.methods.branch import Branch
from medcss.methods.pmcd import Pmcd
from medcss.methods.star import Star

METHODS: dict[str, type[Method]] = {"branch": Branch, "star": Star, "pmcd": Pmcd}
