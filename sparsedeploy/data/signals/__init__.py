"""Raw sensor samples: time base, sensor joins, annotations and resampling."""
