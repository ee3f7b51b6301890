"""The one family of errors. Every message says where, what, and the remedy."""


class MedcssError(Exception):
    """A problem that the user can put right. The command line prints it without a traceback."""


class DataError(MedcssError):
    """A scan, a label or a data set cannot be used as it is."""


class ConfigError(MedcssError):
    """A config file, a policy file or an option is wrong."""


class SiteError(MedcssError):
    """A site is missing, damaged or busy, or cannot do what was asked of it."""


class BundleError(MedcssError):
    """A bundle or a key is refused."""


class PolicyError(MedcssError):
    """The site's privacy policy forbids the action."""


class TrainingError(MedcssError):
    """Training could not finish, so no step was stored."""
