"""Imitations of /sys/devices/system."""

from support.cann import write


def system(folder, cpulists, free_kib, cores):
    """CPU number n + `cores` is the second thread of core n."""
    for node, cpus in cpulists.items():
        rows = {"MemTotal": 2 * free_kib, "MemFree": free_kib - 1, "Inactive(file)": 1}
        rows |= {"Active(file)": 0, "SReclaimable": 0}
        write(folder / f"node/node{node}/cpulist", f"{cpus}\n")
        text = "".join(f"Node {node} {key}:  {size} kB\n" for key, size in rows.items())
        write(folder / f"node/node{node}/meminfo", text)
    for cpu in range(2 * cores):
        siblings = f"{cpu % cores},{cpu % cores + cores}"
        write(folder / f"cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
