"""A site behind MONAI Label's REST protocol, for 3D Slicer."""
