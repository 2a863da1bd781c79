"""`mesh.prepare`: a compiled forward pass and optimizer step for an unchanged torch script."""
