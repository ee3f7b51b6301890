"""The VOC, ADE20K and medical experiments, on the loop and the methods that sites run."""
