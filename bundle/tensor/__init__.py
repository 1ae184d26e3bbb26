"""Tensors in any format: records, boxes, selections and streams."""
