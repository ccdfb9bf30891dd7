_target_: spirals.Spirals
