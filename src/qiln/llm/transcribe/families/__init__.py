"""A `Recogniser` for each family, in the module that `SpeechInfo.family` names."""
