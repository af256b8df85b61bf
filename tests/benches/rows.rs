//! What is measured.

use ferroce_tests::Device;

/// What serves the device while a command runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Server {
    Stock,
    Ferroce,
    Direct,
}

/// A bash command that prints samples, one a line.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Probe {
    pub server: Server,
    pub command: String,
}

#[derive(Clone, Copy)]
pub struct Unit {
    pub name: &'static str,
    pub more_is_better: bool,
}

const NS: Unit = Unit {
    name: "ns",
    more_is_better: false,
};
const US: Unit = Unit {
    name: "us",
    more_is_better: false,
};
const KIB: Unit = Unit {
    name: "KiB",
    more_is_better: false,
};
const MIB_S: Unit = Unit {
    name: "MiB/s",
    more_is_better: true,
};
const MILLION_S: Unit = Unit {
    name: "M/s",
    more_is_better: true,
};

/// A subject, which is ferroce unless the name says otherwise, against a baseline.
pub struct Row {
    pub name: String,
    pub device: Device,
    pub unit: Unit,
    pub baseline: Probe,
    pub subject: Probe,
    /// How many times better the subject is meant to be.
    pub target: Option<f64>,
}

/// A command, and the unit of what it prints.
type Measure = (String, Unit);

impl Row {
    fn new(name: &str, (command, unit): Measure) -> Self {
        Self {
            name: name.into(),
            device: Device::Rxe,
            unit,
            baseline: Probe {
                server: Server::Stock,
                command: command.clone(),
            },
            subject: Probe {
                server: Server::Ferroce,
                command,
            },
            target: Some(1.0),
        }
    }

    fn target(mut self, ratio: f64) -> Self {
        self.target = Some(ratio);
        self
    }

    /// Takes an option away from the baseline.
    fn baseline_without(mut self, option: &str) -> Self {
        self.baseline.command = self.baseline.command.replace(&format!(" {option}"), "");
        self
    }

    /// Compares with ferroce's own plain call.
    fn against_classic(mut self, option: &str) -> Self {
        self.baseline.server = Server::Ferroce;
        self.baseline_without(option)
    }

    fn direct(mut self) -> Self {
        self.subject.server = Server::Direct;
        self
    }

    /// Puts something other than ferroce in the subject's place.
    fn reference(mut self, name: &str, command: &str) -> Self {
        self.name = format!("{name}:{}", self.name);
        self.subject = Probe {
            server: Server::Stock,
            command: command.into(),
        };
        self.target = None;
        self
    }
}

pub fn all() -> Vec<Row> {
    let groups = [
        ("calls", Device::Rxe, calls()),
        ("classic", Device::Rxe, against_classic()),
        ("control", Device::Rxe, control()),
        ("perftest", Device::Rxe, perftests("")),
        ("direct", Device::Rxe, direct()),
        ("siw_calls", Device::Siw, siw_calls()),
        ("siw_perftest", Device::Siw, perftests(" -R")),
    ];
    let rows = groups.into_iter().flat_map(|(group, device, rows)| {
        rows.into_iter().map(move |row| Row {
            name: format!("{group}/{}", row.name),
            device,
            ..row
        })
    });
    rows.collect()
}

/// A row of tests/programs/verbs-bench, named after its arguments.
fn verbs(arguments: &str, unit: Unit) -> Row {
    let name = arguments.split(' ').map(|word| word.trim_end_matches("=1"));
    Row::new(
        &Vec::from_iter(name).join(","),
        (format!("verbs-bench {arguments}"), unit),
    )
}

fn call(arguments: &str) -> Row {
    verbs(arguments, NS)
}

/// The calls that both kinds of device have, after their headline rows.
fn common_calls() -> impl Iterator<Item = Row> {
    let plain = [
        "send inlined=1",
        "send list=16",
        "send write=1",
        "send threads=2",
        "recv list=16",
        "recv srq=1",
        "recv threads=2",
        "poll",
        "empty_poll threads=2",
    ];
    // Stock has no thread domains.
    let in_domain = [
        "send domain=1",
        "recv domain=1",
        "poll list=16 domain=1",
        "empty_poll domain=1",
    ];
    let in_domain = in_domain.map(|arguments| call(arguments).baseline_without("domain=1"));
    plain.map(call).into_iter().chain(in_domain)
}

const EXTENDED: [&str; 5] = [
    "send extended=1",
    "send inlined=1 extended=1",
    "send list=16 extended=1",
    "poll list=16 extended=1",
    "empty_poll extended=1",
];

fn calls() -> Vec<Row> {
    let mut rows = vec![
        call("send").target(20.0),
        call("empty_poll").target(3.0),
        call("recv").target(2.0),
        call("poll list=16").target(1.5),
    ];
    rows.extend(common_calls());
    rows.extend(["send sges=8", "recv sges=8", "send ud=1"].map(call));
    rows.extend(EXTENDED.map(call));
    rows
}

fn against_classic() -> Vec<Row> {
    let mut rows =
        Vec::from(EXTENDED.map(|arguments| call(arguments).against_classic("extended=1")));
    rows.push(call("recv srq=1").against_classic("srq=1"));
    rows
}

fn siw_calls() -> Vec<Row> {
    let mut rows = vec![
        call("send"),
        call("empty_poll").target(2.0),
        call("recv"),
        call("poll list=16"),
    ];
    rows.extend(common_calls());
    rows.extend(["send sges=4", "recv sges=4"].map(call));
    // libsiw has no extended calls.
    rows.extend(EXTENDED.map(|arguments| call(arguments).baseline_without("extended=1")));
    rows.extend(LIFE_CYCLES.map(|arguments| verbs(arguments, US)));
    rows
}

const LIFE_CYCLES: [&str; 5] = ["create_qp", "destroy_qp", "reg_mr", "dereg_mr", "cq"];

fn control() -> Vec<Row> {
    let mut rows = vec![
        Row::new(
            "start_up",
            ("for _ in {1..5}; do verbs-bench start_up; done".into(), US),
        ),
        verbs("memory", KIB),
        verbs("connect_qp", US),
    ];
    rows.extend(LIFE_CYCLES.map(|arguments| verbs(arguments, US)));
    rows.extend(LIFE_CYCLES.map(|arguments| verbs(&format!("{arguments} crowd=1000"), US)));
    rows.extend(["send crowd=1000", "empty_poll crowd=1000"].map(call));
    rows
}

const KIB_64: u32 = 64 << 10;

/// A row of perftest: the rate of small messages, the bandwidth of large ones, or median latency.
fn perftest(test: &str, bytes: u32, options: &str) -> Row {
    // Through the connection manager it is mostly siw, which is six times as fast as rxe.
    let total: u32 = if options.contains("-R") {
        256 << 20
    } else {
        64 << 20
    };
    let count = (total / bytes).clamp(10, 10_000);
    let (column, unit, count, flags) = match test.ends_with("lat") {
        true => (5, US, count.min(2000) / 2, ""),
        false if bytes <= 64 => (5, MILLION_S, count, " --noPeak"),
        false => (4, MIB_S, count, " --noPeak"),
    };
    // perftest's count is for each QP.
    let count = if options.contains("-q 64") {
        count / 64
    } else {
        count
    };
    let size = match bytes {
        0..1024 => format!("{bytes}B"),
        1024..0x10_0000 => format!("{}KiB", bytes >> 10),
        _ => format!("{}MiB", bytes >> 20),
    };
    let name = format!(
        "{test},{size}{}",
        options.replace(" -", ",-").replace(' ', "")
    );
    let command = format!("perftest {column} ib_{test} -s {bytes} -n {count}{flags}{options}");
    Row::new(&name, (command, unit))
}

fn perftests(options: &str) -> Vec<Row> {
    let mut rows = Vec::new();
    for operation in ["send", "write", "read"] {
        let sizes = [64, 4 << 10, KIB_64, 1 << 20];
        rows.extend(sizes.map(|bytes| perftest(&format!("{operation}_bw"), bytes, options)));
        rows.push(perftest(&format!("{operation}_lat"), 64, options));
    }
    // Stock against itself, which shows how much a ratio owes to chance.
    let row = perftest("write_bw", KIB_64, options);
    let again = format!("{} # again", row.baseline.command);
    rows.push(row.reference("stock", &again));
    rows
}

fn direct() -> Vec<Row> {
    let rows = [
        perftest("write_bw", KIB_64, "").target(10.0),
        perftest("read_bw", KIB_64, "").target(10.0),
        perftest("send_bw", KIB_64, "").target(8.0),
        perftest("send_bw", 64, "").target(8.0),
        perftest("write_bw", 64, "").target(3.0),
        perftest("send_lat", 64, "").target(5.0),
        perftest("write_lat", 64, "").target(2.0),
        perftest("send_bw", KIB_64, " -e").target(3.0),
        perftest("write_bw", KIB_64, " -R").target(3.0),
        perftest("write_bw", KIB_64, " -b").target(3.0),
        perftest("send_bw", KIB_64, " --use-srq").target(3.0),
        perftest("write_bw", KIB_64, " -q 64").target(3.0),
        perftest("send_bw", 1, ""),
        perftest("write_bw", 1, ""),
        perftest("send_bw", 4 << 10, ""),
        perftest("write_bw", 4 << 10, ""),
        perftest("send_bw", 8 << 20, ""),
        perftest("write_bw", 8 << 20, ""),
        Row::new("rping", ("rping_round 1000".into(), US)),
        Row::new("rping,60KiB", ("rping_round 200 -S 61440".into(), US)),
    ];
    let references = [
        (
            "process_vm_writev",
            "write_bw",
            KIB_64,
            "verbs-bench vm_write size=65536",
        ),
        (
            "process_vm_writev",
            "write_bw",
            64,
            "verbs-bench vm_write size=64 | awk '{ print $1 * 2^20 / 64e6 }'",
        ),
        (
            "process_vm_writev",
            "write_bw",
            8 << 20,
            "verbs-bench vm_write size=8388608",
        ),
        (
            "ucx",
            "send_bw",
            KIB_64,
            "ucx 6 -t tag_bw -s 65536 -n 5000 -w 500",
        ),
        (
            "ucx",
            "send_bw",
            64,
            "ucx 8 -t tag_bw -s 64 -n 200000 | awk '{ print $1 / 1e6 }'",
        ),
        ("ucx", "send_lat", 64, "ucx 4 -t tag_lat -s 64 -n 50000"),
    ];
    let references = references
        .map(|(name, test, bytes, command)| perftest(test, bytes, "").reference(name, command));
    rows.map(Row::direct)
        .into_iter()
        .chain(references)
        .collect()
}
