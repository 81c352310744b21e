//! MachineSet: keeps a number of like Machines.

pub mod ranking;
