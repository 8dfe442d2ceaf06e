/** The exports of serve.ts, from its bundle and that bundle's code cache. */
import { runCachedBundle } from '../common/code-cache.ts';
import type * as Serve from './serve.ts';

export const { AlreadyRunningError, runDaemon } = runCachedBundle('daemon') as typeof Serve;
