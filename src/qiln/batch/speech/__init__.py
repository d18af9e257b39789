"""Transcribing files into files, so that a later run carries on."""
