"""Looking inside traced code: printing its values, and finding where a NaN comes from."""

from staged.debug._finding import Finding, find_nan
from staged.debug._printing import print

__all__ = ["Finding", "find_nan", "print"]
