//! Access control: beside SELinux's own tools, on bare-metal guests, and from Linux's shell.

mod actions;
mod linux;
mod rig;
mod selinux;
