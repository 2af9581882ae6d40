//! Where the kernel keeps its processes, modules and allocations, and how they are laid out.
//!
//! Each field is looked up with the size that the payload reads, so a field that has changed its
//! size makes the check unavailable, and is never misread.

use bartizan_abi::integrity::{Areas, ModuleName, ModuleText, Modules, Processes};
use zerocopy::FromZeros;

use crate::error::Error;
use crate::kernel::Kernel;
use crate::types::Types;
use crate::{allocators, variables};

const POINTER: u64 = 8;
const LIST: u64 = 16;
const TREE_NODE: u64 = 24;

/// The first task, which the Image holds, is not laid out as the types say.
pub const NO_TASK_LIST: Error = Error::Unrecognised("task list");

/// What the check of processes needs to walk the task list and the table of process IDs.
pub fn processes(kernel: &Kernel, btf: &Types) -> Result<Processes, Error> {
    let init_task = variables::exported(kernel, "init_task")?;
    let namespace = variables::exported(kernel, "init_pid_ns")?;
    let list = btf.field("task_struct.tasks", LIST)?;
    let reaper = btf.field("pid_namespace.child_reaper", POINTER)?;
    let leader = btf.field("task_struct.group_leader", POINTER)?;
    let name = btf.field("task_struct.comm", 16)?;
    if !kernel.pointers.is_empty_list(init_task + list)
        || kernel.pointers.get(init_task + leader) != Some(init_task)
        || kernel.image.bytes(init_task + name, 8) != Some(b"swapper\0")
        || kernel.pointers.get(namespace + reaper) != Some(init_task)
    {
        return Err(NO_TASK_LIST);
    }
    let table = namespace + btf.field("pid_namespace.idr.idr_rt.xa_head", POINTER)?;
    Ok(Processes {
        init_task: kernel.offset(init_task),
        table: kernel.offset(table),
        list,
        id: btf.field("task_struct.tgid", 4)?,
        name,
        // Up to Linux 5.13 it is a `long`, of which the low half is read.
        state: match btf.size("task_struct.state") {
            Ok(_) => btf.field("task_struct.state", 8)?,
            Err(_) => btf.field("task_struct.__state", 4)?,
        },
        exit_state: btf.field("task_struct.exit_state", 4)?,
        leader,
        pid_link: btf.field("task_struct.pid_links[PIDTYPE_TGID]", LIST)?,
        pid_task: btf.field("pid.tasks[PIDTYPE_TGID].first", POINTER)?,
        node_shift: btf.field("xa_node.shift", 1)?,
        node_slots: btf.field("xa_node.slots", 64 * POINTER)?,
    })
}

/// Whether the kernel can load modules at all.
pub fn loads_modules(kernel: &Kernel) -> bool {
    kernel.symbols.has_function("load_module")
}

/// What the check of modules needs to walk their list and their tree.
pub fn modules(kernel: &Kernel, btf: &Types) -> Result<Modules, Error> {
    let states = ["LIVE", "COMING", "GOING", "UNFORMED"];
    let states = states.map(|state| btf.constant(&format!("MODULE_STATE_{state}")));
    if states != [0, 1, 2, 3].map(Some) {
        return Err(Error::Unrecognised("states of a module"));
    }
    let has = |function| kernel.symbols.has_function(function);
    if !has("__mod_tree_insert") {
        return Err(Error::Needs("CONFIG_MODULES_TREE_LOOKUP"));
    }
    let loads = variables::loaded_by(kernel, &["print_modules"], POINTER);
    let head = variables::variable(kernel, "modules", loads, |at| {
        kernel.pointers.is_empty_list(at)
    })?;
    // An empty tree's range of addresses starts at the highest.
    let lowest = btf.field("mod_tree_root.addr_min", 8)?;
    let is_empty_tree = |at| kernel.image.u64(at + lowest) == Some(u64::MAX);
    let users = kernel.xrefs(&["__mod_tree_insert", "mod_tree_insert", "mod_tree_remove"]);
    let loads = users.loads.iter().map(|load| load.start);
    let tree = variables::variable(
        kernel,
        "mod_tree",
        loads.chain(users.addresses),
        is_empty_tree,
    )?;

    let in_tree = |path, size| Ok(kernel.offset(tree + btf.field(path, size)?));
    let array = |items, length| Ok([btf.field(items, POINTER)?, btf.field(length, 4)?]);
    let text = |base, size| array(base, size).map(|[base, size]| ModuleText { base, size });
    // Linux 6.4 replaced the two layouts with one allocation for each kind of memory.
    let [text, init_text, constants, sealed, variables] = match btf.size("module.core_layout") {
        Ok(_) => [
            text("module.core_layout.base", "module.core_layout.text_size")?,
            text("module.init_layout.base", "module.init_layout.text_size")?,
            text("module.core_layout.base", "module.core_layout.ro_size")?,
            text(
                "module.core_layout.base",
                "module.core_layout.ro_after_init_size",
            )?,
            text("module.core_layout.base", "module.core_layout.size")?,
        ],
        Err(_) => [
            text("module.mem[MOD_TEXT].base", "module.mem[MOD_TEXT].size")?,
            text(
                "module.mem[MOD_INIT_TEXT].base",
                "module.mem[MOD_INIT_TEXT].size",
            )?,
            text("module.mem[MOD_RODATA].base", "module.mem[MOD_RODATA].size")?,
            text(
                "module.mem[MOD_RO_AFTER_INIT].base",
                "module.mem[MOD_RO_AFTER_INIT].size",
            )?,
            text("module.mem[MOD_DATA].base", "module.mem[MOD_DATA].size")?,
        ],
    };
    if !has("sysfs_create_dir_ns") {
        return Err(Error::Needs("CONFIG_SYSFS"));
    }
    let mut layout = Modules {
        head: kernel.offset(head),
        sequence: in_tree("mod_tree_root.root.seq.seqcount.sequence", 4)?,
        roots: [
            in_tree("mod_tree_root.root.tree[0]", POINTER)?,
            in_tree("mod_tree_root.root.tree[1]", POINTER)?,
        ],
        node_links: [
            btf.field("mod_tree_node.node.node[0]", TREE_NODE)?,
            btf.field("mod_tree_node.node.node[1]", TREE_NODE)?,
        ],
        node_module: btf.field("mod_tree_node.mod", POINTER)?,
        list: btf.field("module.list", LIST)?,
        state: btf.field("module.state", 4)?,
        name: btf.field("module.name", size_of::<ModuleName>() as u64)?,
        sysfs_node: btf.field("module.mkobj.kobj.sd", POINTER)?,
        sysfs_id: btf.field("kernfs_node.id", 8)?,
        text,
        init_text,
        data: [constants, sealed, variables],
        per_cpu: btf.field("module.percpu", POINTER)?,
        image_size: kernel.offset(kernel.image.size_in_memory()),
        ..Modules::new_zeroed()
    };
    if has("jump_label_init") {
        layout.jump_labels = array("module.jump_entries", "module.num_jump_entries")?;
    }
    if has("ftrace_init") {
        layout.traceable = array("module.ftrace_callsites", "module.num_ftrace_callsites")?;
        layout.tracer_stubs = btf.field("module.arch.ftrace_trampolines", POINTER)?;
    }
    Ok(layout)
}

/// What the check of executable memory needs to find who allocated an address.
pub fn areas(kernel: &Kernel, btf: &Types) -> Result<Areas, Error> {
    let mut layout = Areas {
        node: btf.field("vmap_area.rb_node", TREE_NODE)?,
        start: btf.field("vmap_area.va_start", 8)?,
        end: btf.field("vmap_area.va_end", 8)?,
        vm: btf.field("vmap_area.vm", POINTER)?,
        caller: btf.field("vm_struct.caller", POINTER)?,
        allocators: allocators::find(kernel)?,
        ..Areas::new_zeroed()
    };
    // Linux 6.9 replaced the one tree with an array, which at first has a single element.
    if let Ok(stride) = btf.size("vmap_node") {
        let readers: [&[_]; 2] = [&["find_vmap_area"], &["vmap_node_shrink_count"]];
        let loads = |size| variables::loaded_by_both(kernel, readers, size);
        let is_array =
            |at| (kernel.pointers.get(at)).is_some_and(|to| variables::is_variable(kernel, to));
        let is_one = |at| kernel.image.u32(at) == Some(1);
        layout.trees = kernel.offset(variables::variable(
            kernel,
            "vmap_nodes",
            loads(POINTER),
            is_array,
        )?);
        layout.count = kernel.offset(variables::variable(
            kernel,
            "nr_vmap_nodes",
            loads(4),
            is_one,
        )?);
        layout.root = btf.field("vmap_node.busy.root", POINTER)?;
        layout.stride = stride;
    } else {
        let finders = ["find_vmap_area", "find_vm_area", "__find_vmap_area"];
        let removers = [
            "remove_vm_area",
            "find_unlink_vmap_area",
            "__find_vmap_area",
        ];
        let mut loads = variables::loaded_by_both(kernel, [&finders, &removers], POINTER);
        // A search starts at the root. What seems to be loaded later is some node's field.
        loads.truncate(1);
        let starts_empty = |at| kernel.image.u64(at).unwrap_or(0) == 0;
        layout.trees = kernel.offset(variables::variable(
            kernel,
            "vmap_area_root",
            loads,
            starts_empty,
        )?);
    }
    Ok(layout)
}
