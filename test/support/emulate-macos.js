// Import this first. It sets process.platform to darwin, and makes paths under /proc and /sys fail with ENOENT.
import fs from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
// koffi selects its binary by process.platform, so it must load before the override.
import 'koffi';

Object.defineProperty(process, 'platform', { value: 'darwin' });
for (const name of ['readFileSync', 'openSync', 'readdirSync', 'statSync']) {
  const originalFunction = fs[name];
  fs[name] = (path, ...remainingArgs) =>
    originalFunction(/^\/(?:proc|sys)\//.test(path) ? `/absent${path}` : path, ...remainingArgs);
}
syncBuiltinESMExports();
