"""What the exporter and the runners share: the file, its signature and the limits on its shapes."""
