"""From a graph to machine code: layout, fusion, memory, schedules and the two emitters."""
