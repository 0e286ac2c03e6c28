"""Playing on Ray. Only `scope`, `pieces` and `mirror` are imported where no worker is asked for."""
