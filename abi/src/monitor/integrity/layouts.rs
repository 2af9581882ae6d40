//! Where one build of Linux keeps the structures that the payload walks. `pack` finds these numbers
//! in the kernel's symbols and type information, so the payload has no knowledge of any version.
//!
//! An *offset* counts from the start of the watched range. A *field*, such as `task_struct.tgid`,
//! counts from the start of the structure that holds it.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::base::Span;

/// Defines a structure of offsets, fields and constants.
macro_rules! layout {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }
    };
}

layout! {
    /// The offsets of the parts of kallsyms, which is itself read-only data.
    SymbolTable {
        /// How many symbols there are.
        count: u64,
        /// The offset of the first symbol, modulo 2^64.
        bias: u64,
        /// A 32-bit address for each symbol, in rising order.
        addresses: u64,
        /// What to add to each address for every one before it: 4 where an address counts from its
        /// own place in the table, as from Linux 7.0, and otherwise 0.
        step: u64,
        /// A length and that many tokens for each symbol.
        names: u64,
        /// The 32-bit position in `names` of every 256th symbol.
        markers: u64,
        /// The strings that tokens stand for.
        tokens: u64,
        /// The 16-bit position in `tokens` of each.
        token_index: u64,
    }
}

layout! {
    /// The task list and the table of process IDs.
    Processes {
        /// The offset of `init_task`, which heads the list.
        init_task: u64,
        /// The offset of the pointer to the table's root.
        table: u64,
        /// `task_struct.tasks`.
        list: u64,
        /// `task_struct.tgid`.
        id: u64,
        /// `task_struct.comm`.
        name: u64,
        /// `task_struct.__state`.
        state: u64,
        /// `task_struct.exit_state`.
        exit_state: u64,
        /// `task_struct.group_leader`.
        leader: u64,
        /// `task_struct.pid_links[PIDTYPE_TGID]`.
        pid_link: u64,
        /// `pid.tasks[PIDTYPE_TGID]`.
        pid_task: u64,
        /// `xa_node.shift`.
        node_shift: u64,
        /// `xa_node.slots`, of which there are 64.
        node_slots: u64,
    }
}

layout! {
    /// The fields of `module` that say where one kind of its memory is.
    ModuleText {
        /// A pointer.
        base: u64,
        /// 32 bits.
        size: u64,
    }
}

layout! {
    /// The list of modules and the tree of their addresses. All zero if the kernel loads none.
    Modules {
        /// The offset of `modules`, which heads the list.
        head: u64,
        /// The offset of the tree's count of changes.
        sequence: u64,
        /// The offsets of the roots of the tree's two copies.
        roots: [u64; 2],
        /// `mod_tree_node.node.node`: its place in each copy.
        node_links: [u64; 2],
        /// `mod_tree_node.mod`.
        node_module: u64,
        /// `module.list`.
        list: u64,
        /// `module.state`.
        state: u64,
        /// `module.name`.
        name: u64,
        /// `module.mkobj.kobj.sd`.
        sysfs_node: u64,
        /// `kernfs_node.id`.
        sysfs_id: u64,
        /// The code that stays.
        text: ModuleText,
        /// The code that is freed once the module has started.
        init_text: ModuleText,
        /// Its constants, what is sealed once it has started, and its variables. Before Linux 6.4 these
        /// follow its code in one allocation, and each size counts from the start of that.
        data: [ModuleText; 3],
        /// `module.percpu`.
        per_cpu: u64,
        /// The offset of the end of the Image's variables, up to which modules may refer to it.
        image_size: u64,
        /// `module.jump_entries` and `num_jump_entries`, or zeros.
        jump_labels: [u64; 2],
        /// `module.ftrace_callsites` and `num_ftrace_callsites`, or zeros.
        traceable: [u64; 2],
        /// `module.arch.ftrace_trampolines`.
        tracer_stubs: u64,
    }
}

layout! {
    /// Linux's record of the virtual memory that it has allocated, and for whom.
    Areas {
        /// The offset of the one tree's root, or else of the pointer to an array of trees.
        trees: u64,
        /// The offset of that array's 32-bit length, or 0 if there is one tree.
        count: u64,
        /// The size of the array's elements.
        stride: u64,
        /// The field of an element that holds its root.
        root: u64,
        /// `vmap_area.rb_node`.
        node: u64,
        /// `vmap_area.va_start`.
        start: u64,
        /// `vmap_area.va_end`.
        end: u64,
        /// `vmap_area.vm`.
        vm: u64,
        /// `vm_struct.caller`.
        caller: u64,
        /// For each [`Feature`](super::Feature), the offsets of the functions that allocate its code, then zeros.
        allocators: [[Span; 8]; 4],
    }
}

layout! {
    /// The stubs that BPF LSM programs attach to. All zero if the kernel cannot attach any.
    LsmHooks {
        /// Offsets that include every [`Site::LSM_CALL`](super::Site::LSM_CALL).
        code: Span,
        /// `ftrace_ops.direct_call`.
        direct_call: u64,
    }
}
