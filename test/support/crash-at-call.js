// Preloaded into a daemon. If the file CRASH_FILE contains "NAME COUNT", the daemon kills itself just before its
// COUNTth call of fs.NAME on a path in a `Tree`.
import fs from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';

let callCount = 0;
for (const name of ['renameSync', 'rmdirSync', 'utimesSync']) {
  const originalFunction = fs[name];
  fs[name] = (path, ...parameters) => {
    const file = process.env.CRASH_FILE;
    const [crashName, count] = fs.existsSync(file) ? fs.readFileSync(file, 'utf8').split(' ') : [];
    if (name === crashName && String(path).startsWith('/proc/self/fd/') && ++callCount === Number(count)) {
      process.kill(process.pid, 'SIGKILL');
    }
    return originalFunction(path, ...parameters);
  };
}
syncBuiltinESMExports();
