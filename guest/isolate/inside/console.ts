import { cleanStack } from '../../javascript/errors.ts';
import { callHost } from './host.ts';
import { createPreview } from './value-preview.ts';

/** A replica has no methods, so placeholders that call toString() or toJSON() are resolved in the isolate. */
function resolvePlaceholders([format, ...args]: [string, ...unknown[]]): unknown[] {
  let nextIndex = 0;
  const resolvedFormat = format.replace(/%[sdifjoOc%]/g, (placeholder) => {
    if (placeholder === '%%' || nextIndex >= args.length) return placeholder;
    const index = nextIndex++;
    const value = args[index];
    if (placeholder === '%j') {
      args[index] = JSON.stringify(value);
      return '%s';
    }
    const toString: unknown = Object(value) === value ? Reflect.get(value as object, 'toString') : undefined;
    const hasCustomToString = typeof toString === 'function' && !String(toString).includes('[native code]');
    if (placeholder === '%s' && (hasCustomToString || typeof value === 'function')) args[index] = String(value);
    return placeholder;
  });
  return [resolvedFormat, ...args];
}

export function createConsole() {
  const countsByLabel = new Map<string, number>();
  const startTimesByLabel = new Map<string, number>();
  let indentWidth = 0;

  const printValues = (method: 'log' | 'error' | 'dir' | 'table', args: unknown[], depth = 4, maxItems = 101): void => {
    const previews = args.map((value) => createPreview(value, depth, maxItems));
    callHost('printToConsole', method, previews, indentWidth);
  };
  const createLogMethod =
    (method: 'log' | 'error') =>
    (...args: unknown[]): void => {
      const [firstArgument, ...remainingArgs] = args;
      if (typeof firstArgument !== 'string') printValues(method, args);
      else if (remainingArgs.length === 0 && indentWidth === 0)
        callHost('writeOutput', method === 'log' ? 1 : 2, `${firstArgument}\n`);
      else printValues(method, resolvePlaceholders([firstArgument, ...remainingArgs]));
    };
  const [printLog, printError] = [createLogMethod('log'), createLogMethod('error')];
  const addPrefix = (prefix: string, [firstArgument, ...remainingArgs]: unknown[]): unknown[] => {
    if (typeof firstArgument === 'string') return [`${prefix}: ${firstArgument}`, ...remainingArgs];
    return firstArgument === undefined ? [prefix] : [prefix, firstArgument, ...remainingArgs];
  };
  const startGroup = (...label: unknown[]): void => {
    if (label.length > 0) printLog(...label);
    indentWidth += 2;
  };
  const printElapsedTime = (label = 'default', ...args: unknown[]): void => {
    const startTime = startTimesByLabel.get(label);
    if (startTime === undefined) printError(`Warning: No such label '${label}'`);
    else printLog('%s: %sms', label, (callHost('getElapsedMs') - startTime).toFixed(3), ...args);
  };

  return {
    ...{ log: printLog, info: printLog, debug: printLog, dirxml: printLog, error: printError, warn: printError },
    ...{ group: startGroup, groupCollapsed: startGroup, timeLog: printElapsedTime },
    groupEnd: (): void => void (indentWidth = Math.max(0, indentWidth - 2)),
    clear: (): void => undefined,
    table: (...args: unknown[]): void => printValues('table', args, 4, Infinity),
    dir(value: unknown, options: { depth?: number | null; maxArrayLength?: number | null } = {}): void {
      const { depth = 2, maxArrayLength = 100 } = options;
      printValues('dir', [value, options], Math.min(depth ?? Infinity, 200), (maxArrayLength ?? Infinity) + 1);
    },
    assert(condition: unknown, ...args: unknown[]): void {
      if (!condition) printError(...addPrefix('Assertion failed', args));
    },
    trace(...args: unknown[]): void {
      printError(...addPrefix('Trace', args));
      printError(cleanStack(new Error().stack ?? '').replace(/^Error\n?/, ''));
    },
    count(label = 'default'): void {
      countsByLabel.set(label, (countsByLabel.get(label) ?? 0) + 1);
      printLog('%s: %d', label, countsByLabel.get(label));
    },
    countReset: (label = 'default'): void => void countsByLabel.delete(label),
    time: (label = 'default'): void => void startTimesByLabel.set(label, callHost('getElapsedMs')),
    timeEnd(label = 'default'): void {
      printElapsedTime(label);
      startTimesByLabel.delete(label);
    },
  };
}
