"""Detectors and segmenters of any library, behind one call: photos in, and one tensor out."""
