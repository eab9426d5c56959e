"""Reading and editing KLARF, the defect list format of wafer inspection tools."""
