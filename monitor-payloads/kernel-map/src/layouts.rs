//! Where the kernel keeps its processes, modules and allocations, and how they are laid out.

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{Areas, Feature, ModuleName, ModuleText, Modules, Processes};

use zerocopy::FromZeros;

use crate::btf::Btf;
use crate::code::References;
use crate::{Error, Kernel};

const POINTER: u64 = 8;
const LIST: u64 = 16;
const TREE_NODE: u64 = 24;

pub fn processes(kernel: &Kernel, btf: &Btf) -> Result<Processes, Error> {
    let init_task = kernel.exported("init_task")?;
    let namespace = kernel.exported("init_pid_ns")?;
    let list = btf.field("task_struct.tasks", LIST)?;
    let reaper = btf.field("pid_namespace.child_reaper", POINTER)?;
    if !kernel.pointers.is_empty_list(init_task + list)
        || kernel.pointers.get(namespace + reaper) != Some(init_task)
    {
        return Err(Error::Unrecognised("task list"));
    }
    let table = namespace + btf.field("pid_namespace.idr.idr_rt.xa_head", POINTER)?;
    Ok(Processes {
        init_task: kernel.offset(init_task),
        table: kernel.offset(table),
        list,
        id: btf.field("task_struct.tgid", 4)?,
        name: btf.field("task_struct.comm", 16)?,
        state: btf.field("task_struct.__state", 4)?,
        exit_state: btf.field("task_struct.exit_state", 4)?,
        leader: btf.field("task_struct.group_leader", POINTER)?,
        pid_link: btf.field("task_struct.pid_links[PIDTYPE_TGID]", LIST)?,
        pid_task: btf.field("pid.tasks[PIDTYPE_TGID].first", POINTER)?,
        node_shift: btf.field("xa_node.shift", 1)?,
        node_slots: btf.field("xa_node.slots", 64 * POINTER)?,
    })
}

pub fn loads_modules(kernel: &Kernel) -> bool {
    kernel.symbols.get("find_module_all").is_some()
}

pub fn modules(kernel: &Kernel, btf: &Btf) -> Result<Modules, Error> {
    let states = ["LIVE", "COMING", "GOING", "UNFORMED"];
    let states = states.map(|state| btf.constant(&format!("MODULE_STATE_{state}")));
    if kernel.symbols.get("mod_tree_insert").is_none() {
        return Err(Error::Needs("CONFIG_MODULES_TREE_LOOKUP"));
    }
    let head = kernel.read_by("modules", POINTER, ["find_module_all", "print_modules"])?;
    let tree = kernel.read_by("mod_tree", 4, ["mod_tree_remove", "mod_tree_remove_init"])?;
    let lowest = tree + btf.field("mod_tree_root.addr_min", 8)?;
    if states != [0, 1, 2, 3].map(Some)
        || !kernel.pointers.is_empty_list(head)
        || kernel.image.u64(lowest) != Some(u64::MAX)
    {
        return Err(Error::Unrecognised("list of modules"));
    }

    let in_tree = |path, size| Ok(kernel.offset(tree + btf.field(path, size)?));
    let array = |items, length| Ok([btf.field(items, POINTER)?, btf.field(length, 4)?]);
    let text = |base, size| array(base, size).map(|[base, size]| ModuleText { base, size });
    let has = |symbol| kernel.symbols.get(symbol).is_some();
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
        sysfs_id: (btf.field("kernfs_node.id", 8).ok())
            .filter(|_| has("mod_sysfs_setup"))
            .ok_or(Error::Needs("CONFIG_SYSFS"))?,
        text: text("module.core_layout.base", "module.core_layout.text_size")
            .or_else(|_: Error| text("module.mem[MOD_TEXT].base", "module.mem[MOD_TEXT].size"))?,
        init_text: text("module.init_layout.base", "module.init_layout.text_size").or_else(
            |_| {
                text(
                    "module.mem[MOD_INIT_TEXT].base",
                    "module.mem[MOD_INIT_TEXT].size",
                )
            },
        )?,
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

pub fn areas(kernel: &Kernel, btf: &Btf) -> Result<Areas, Error> {
    let mut layout = Areas {
        node: btf.field("vmap_area.rb_node", TREE_NODE)?,
        start: btf.field("vmap_area.va_start", 8)?,
        end: btf.field("vmap_area.va_end", 8)?,
        vm: btf.field("vmap_area.vm", POINTER)?,
        caller: btf.field("vm_struct.caller", POINTER)?,
        ..Areas::new_zeroed()
    };
    if let Ok(stride) = btf.size("vmap_node") {
        let listed = |name| kernel.symbols.get(name).map(|at| kernel.offset(at));
        (layout.trees, layout.count) = (listed("vmap_nodes").zip(listed("nr_vmap_nodes")))
            .ok_or(Error::Needs("CONFIG_KALLSYMS_ALL"))?;
        layout.root = btf.field("vmap_node.busy.root", POINTER)?;
        layout.stride = stride;
    } else {
        let readers = ["find_vmap_area", "remove_vm_area"];
        layout.trees = kernel.offset(kernel.read_by("vmap_area_root", POINTER, readers)?);
    }

    // Which function Linux records depends on what the compiler inlined, so each is a candidate.
    let loader = [
        "module_memory_alloc",
        "move_module",
        "layout_and_allocate",
        "load_module",
    ];
    for (feature, sign, candidates) in [
        (Feature::Modules, "find_module_all", &loader[..]),
        (
            Feature::Bpf,
            "bpf_jit_binary_alloc",
            &["bpf_jit_alloc_exec"],
        ),
        (
            Feature::Kprobes,
            "register_kprobe",
            &["alloc_insn_page", "__get_insn_slot"],
        ),
    ] {
        if kernel.symbols.get(sign).is_none() {
            continue;
        }
        let functions = candidates
            .iter()
            .filter_map(|name| kernel.symbols.function(name));
        let functions: Vec<Span> = functions.collect();
        if !functions
            .iter()
            .any(|&function| allocates(kernel, function))
        {
            return Err(Error::Unrecognised("allocators of code"));
        }
        for (slot, function) in layout.allocators[feature as usize]
            .iter_mut()
            .zip(functions)
        {
            *slot = Span::new(kernel.offset(function.start), function.size);
        }
    }
    Ok(layout)
}

/// Whether `function` calls one that maps memory and records its caller.
fn allocates(kernel: &Kernel, function: Span) -> bool {
    const ALLOCATORS: [&str; 6] = [
        "execmem_alloc",
        "module_alloc",
        "vmalloc",
        "vmalloc_noprof",
        "__vmalloc_node_range",
        "__vmalloc_node_range_noprof",
    ];
    let allocators = ALLOCATORS.map(|name| kernel.symbols.get(name));
    let calls = References::of(kernel.image, function).calls;
    calls
        .into_iter()
        .any(|callee| allocators.contains(&Some(callee)))
}
