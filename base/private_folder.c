/* Apart from the other files' calls, so that the GPU back end does not link Windows' security library. */
#include <stdlib.h>

#include "base/path.h"
#include "base/system.h"

bool os_make_private_folder(const char *path, sluice_error *error) {
    char *parent = path_folder(path);
    bool ok = parent ? os_make_folders(parent, error) : fail_memory(error);
    free(parent);
    int code = ok ? system_make_private_folder(path) : 0;
    return ok && (!code || fail_system(error, code, "cannot make %s a private folder", path));
}
