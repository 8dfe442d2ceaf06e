// Loaded into the CLI with --import. Disables the layer named in DISABLED_LAYER in every sandbox.
// It also disables the launcher's own checks, so that only verify's probes can detect the missing layer.
import { Egress } from '../../../src/network/egress.ts';
import { SCMP_ACT, Libseccomp } from '../../../src/os/ffi/seccomp.ts';
import { Bubblewrap } from '../../../src/sandbox/backends/bubblewrap/backend.ts';
import { Job } from '../../../src/sandbox/job.ts';
import { Launcher } from '../../../src/sandbox/launcher/launcher.ts';
import { DiskMeter } from '../../../src/sandbox/limits/disk-meter.ts';
import { FileRules } from '../../../src/workspace/rules/file-rules.ts';
import '../../support/unbundled.js';

/** Wraps `target[methodName]`, so that it is called with the arguments that `mapArguments` returns. */
function patchArguments(target, methodName, mapArguments) {
  const originalMethod = target[methodName];
  target[methodName] = function (...args) {
    return originalMethod.apply(this, mapArguments(...args));
  };
}

const FIELDS_PER_CHECK = 4;
patchArguments(Launcher.prototype, 'request', (fields, fds) => [fields[0] === 'check' ? ['check', 0] : fields, fds]);
patchArguments(Launcher.prototype, 'spawnSupervisor', (setup, fds) => [
  [0, ...setup.slice(1 + FIELDS_PER_CHECK * setup[0])],
  fds,
]);

/** The broker gets no guarded roots, so it enforces no `hide` or `protect` rule. */
function disableBroker() {
  patchArguments(Bubblewrap.prototype, 'openInstance', (plan, options, _rules, isUrgent) => [
    plan,
    options,
    new FileRules({ ...plan, grants: [] }),
    isUrgent,
  ]);
}

/** The host's whole temporary directory is mounted writable. */
function disableMountIsolation() {
  const tempGrant = { path: process.env.TMPDIR, access: 'write', source: 'policy', isDirectory: true };
  const owner = { uid: process.getuid(), gid: process.getgid() };
  patchArguments(Bubblewrap.prototype, 'openInstance', (plan, options, rules, isUrgent) => {
    const grants = [...plan.grants.filter(({ source }) => source === 'system'), { ...tempGrant, owner }];
    const isOutside = (path) => !path.startsWith(tempGrant.path);
    const files = plan.files.filter(({ path }) => isOutside(path));
    const widenedPlan = { ...plan, grants, files, scratch: plan.scratch.filter(isOutside) };
    return [options.hasGuests ? widenedPlan : plan, options, rules, isUrgent];
  });
}

/** The gateway is disabled too, since it would listen on the host's network. */
function disableNetworkIsolation() {
  patchArguments(Launcher, 'start', (startOptions) => [
    { ...startOptions, argv: startOptions.argv.filter((argument) => argument !== '--unshare-net') },
  ]);
  Egress.prototype.openGateway = async () => ({ close() {}, resetReportedDenials() {}, observeConnect() {} });
}

function disableSeccomp() {
  const isNotifyRule = ({ action }) => action === SCMP_ACT.notify;
  patchArguments(Libseccomp.prototype, 'compileFilter', (machine, _defaultAction, rules) => [
    machine,
    SCMP_ACT.allow,
    rules.filter(isNotifyRule),
  ]);
}

/** Disables the disk usage polling. RLIMIT_FSIZE still limits each file. */
function disableDiskMeter() {
  DiskMeter.prototype.watch = () => undefined;
}

function disableEnvironmentFilter() {
  patchArguments(Job.prototype, 'start', (command) => [{ ...command, env: { ...process.env, ...command.env } }]);
}

const DISABLE_FUNCTIONS = {
  broker: disableBroker,
  mount: disableMountIsolation,
  network: disableNetworkIsolation,
  seccomp: disableSeccomp,
  meter: disableDiskMeter,
  environment: disableEnvironmentFilter,
};
DISABLE_FUNCTIONS[process.env.DISABLED_LAYER]();
